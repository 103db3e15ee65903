"""The parameter server's clients, for `exchange: rounds` (FedAvg) and `exchange: asynchronous` (FedBuff, A3C)."""
