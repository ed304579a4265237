_target_: digits
