defaults: [auto, _self_]
_target_: ehms_mlp
