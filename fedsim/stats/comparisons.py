"""The names under which scenarios, comparisons and their floors are stored, and those that a reader sees."""

CENTRAL_POOLED, FEDERATED_POOLED, FEDERATED_LOCAL = "MC_DT", "MF_DT", "MF_DL"
"""The scenarios: which model is explained, and whether against the pooled background or each client's own."""

CENTRAL_GAP, LOCAL_GAP, FINAL_GAP = "MF_DT:MC_DT", "MF_DL:MF_DT", "MF_DT:final"
PERSONAL_LOCAL, PERSONAL_GAP = "MP_DL", "MP_DL:MF_DL"
WITHOUT_NOISE = "unclipped"
"""In place of a scenario: the control at ε = inf, explained as `MF_DT` is."""
SEED_FLOOR, FEDERATED_FLOOR = "floor:seed", "floor:seed_federated"
BACKGROUND_FLOOR, ESTIMATOR_FLOOR = "floor:background", "floor:estimator"
FLOOR_OF = {CENTRAL_GAP: SEED_FLOOR, LOCAL_GAP: BACKGROUND_FLOOR}

SCENARIOS = {CENTRAL_POOLED: "central", FEDERATED_POOLED: "federated", FEDERATED_LOCAL: "local"}
NAMES = {
    CENTRAL_GAP: "federated vs central",
    LOCAL_GAP: "local vs global",
    SEED_FLOOR: "seed floor",
    FEDERATED_FLOOR: "federated seed floor",
    BACKGROUND_FLOOR: "background floor",
    ESTIMATOR_FLOOR: "estimator floor",
}
