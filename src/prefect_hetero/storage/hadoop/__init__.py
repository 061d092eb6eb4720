"""An fsspec file system for HDFS, on hdfs-native."""
