"""The command line, configs, runs, data sets and reports."""
