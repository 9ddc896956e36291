"""The one chooser of columns, which gives them their roles once for a whole source (docs/formats.md#choosing-columns).

A flag always wins. Otherwise a column gets a role by its usual name, or by being the only one that could fill it, and
never by its place. Where there are two readings, the content settles which is right, or the run stops and names the
flag for each.
"""
