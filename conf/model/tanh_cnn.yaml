defaults: [auto, _self_]
_target_: tanh_cnn
