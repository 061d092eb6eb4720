"""Access to HDFS, object stores, web servers and local disks, and the credentials for them."""
