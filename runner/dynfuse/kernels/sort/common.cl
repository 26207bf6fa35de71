{# What every sort has: entries, their order, and their place in scratch memory. #}
{% extends "emit/base.cl" %}

{% block instructions %}
{% if is_wide %}
typedef ulong2 entry_t;
#define PRECEDES(a, b) (((a).y < (b).y) | ((a).y == (b).y) & ((a).x < (b).x))
#define READ(entries, at) vload2(at, entries)
#define WRITE(entries, at, entry) vstore2(entry, at, entries)
{% else %}
typedef {{ word }} entry_t;
#define PRECEDES(a, b) ((a) < (b))
#define READ(entries, at) (entries)[at]
#define WRITE(entries, at, entry) (entries)[at] = (entry)
{% endif %}
// What a tile is filled up with. It precedes no entry.
#define PADDING (~(entry_t)0)

{% endblock %}
