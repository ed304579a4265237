_target_: flwr.server.strategy.FedMedian
