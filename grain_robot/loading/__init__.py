"""From a config to a Grain dataset; its iterator and state; hosts and devices."""
