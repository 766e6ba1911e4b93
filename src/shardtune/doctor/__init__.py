"""`shardtune doctor`: checks of the cluster that it is started on."""
