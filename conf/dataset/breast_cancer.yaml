_target_: breast_cancer
