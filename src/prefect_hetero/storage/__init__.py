"""Where data lives: HDFS, object stores, the web and local disks, and the keys to them."""
