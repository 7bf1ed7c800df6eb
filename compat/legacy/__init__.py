"""Stand-ins for compiled extensions that no longer build, call for call.

`maskrcnn` is maskrcnn-benchmark's `_C`. `dcn_v2_ext` is DCNv2's `_ext`, and `dcn_v2` its modules.
"""
