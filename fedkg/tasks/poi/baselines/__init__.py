"""The published method and federated averaging: SASRec without privacy, which only `simulate` runs."""
