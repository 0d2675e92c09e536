"""Workers as Ray actors: the connection, the reservation of pools, and worker groups."""
