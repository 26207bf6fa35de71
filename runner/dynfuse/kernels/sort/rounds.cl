{# Where a round of a tournament finds a row's entries, and where it leaves those that it keeps of a tile. #}

{% macro read(round, position) %}
{% if round.source %}
READ({{ round.source }}, (size_t)row * {{ round.length }} + {{ position }})
{%- else %}
load(ARGUMENTS, row, {{ position }})
{%- endif %}
{% endmacro %}

{% macro write(round, row, entry) %}
{% if round.destination %}
WRITE({{ round.destination }}, ((size_t){{ row }} * {{ round.tiles }} + tile) * KEPT + rank, {{ entry }})
{%- else %}
store(ARGUMENTS, {{ row }}, rank, {{ entry }})
{%- endif %}
{% endmacro %}
