"""Device meshes, sharding, and coordination of the processes of a multi-host job."""
