"""The release. Cache keys cover it, because another release may compile a model differently."""

VERSION = "0.2.0"
