"""The data source `ppmq`, through which Spark reads and writes topics."""
