"""The labelled samples of a site, their splits, and the ledger of the patients that each model has seen."""
