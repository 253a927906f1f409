"""The release number, which all three packages share."""

VERSION = "0.1.0"
