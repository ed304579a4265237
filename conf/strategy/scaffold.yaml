_target_: fedsim.Scaffold
