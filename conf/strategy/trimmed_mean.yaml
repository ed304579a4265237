_target_: flwr.server.strategy.FedTrimmedAvg
beta: 0.25  # the share cut from each end; any less cuts nothing from four clients
