"""Decentralized averaging over a directed graph, without a server: the gossip base class and push-sum."""
