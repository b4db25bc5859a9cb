"""Takes the secrets that earlier releases stored out of a warehouse, a backup and the state folder."""
