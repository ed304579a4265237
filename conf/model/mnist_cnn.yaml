defaults: [auto, _self_]
_target_: mnist_cnn
