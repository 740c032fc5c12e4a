"""The trainer that every arm uses, and the rounds that a site runs with it."""
