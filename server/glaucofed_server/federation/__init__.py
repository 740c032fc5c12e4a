"""The ServerApp: requests to the sites, federated rounds, and plain and secure aggregation."""
