"""From a config to a folder of episodes, and from that folder to other tools' formats."""
