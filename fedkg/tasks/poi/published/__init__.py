"""The published method and its baseline, with SASRec and without privacy. Only `simulate` runs them."""

from fedkg.tasks.poi.published.fits import train

__all__ = ["train"]
