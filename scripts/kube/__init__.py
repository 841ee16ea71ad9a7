"""Runs the Helm chart's pods on one machine, with stand-ins for the parts of Kubernetes."""
