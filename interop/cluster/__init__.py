"""Jobs on two hosts, which are network namespaces of one machine."""
