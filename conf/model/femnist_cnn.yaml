defaults: [auto, _self_]
_target_: femnist_cnn
