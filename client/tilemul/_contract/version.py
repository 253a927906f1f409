"""The release number, which all three packages share."""

VERSION = "0.2.0"
