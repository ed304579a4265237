_target_: flwr.server.strategy.FedAvgM
server_learning_rate: 1.0
server_momentum: 0.5
