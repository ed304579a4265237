_target_: flwr.server.strategy.FedProx
proximal_mu: 0.1
