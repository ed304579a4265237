_target_: flwr.server.strategy.FedAvg
