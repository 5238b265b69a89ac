"""Jinja that runs before a model's chat template, and rewrites the messages into ones it knows.

It is Jinja, not Python, so that a saved tokeniser can carry it to wherever the model is served.
"""

PLAIN_LINES = "{% for message in messages %}{{ message.content }}\n{% endfor %}"

TOOLS_AS_TEXT_NOTE = "{#- rlkern: tools, calls and results as text -#}"

# `ROLE` is the role of the turn that lists the tools.
_TOOLS_AS_TEXT = r"""
{%- set as_text = namespace(turns=[], text='', listing='', after_result=false) -%}
{%- if tools -%}
  {%- set as_text.listing = 'To use a tool, write '
      ~ '<tool_call>{"name": ..., "arguments": {...}}</tool_call>. Tools:' -%}
  {%- for tool in tools -%}
    {%- set as_text.listing = as_text.listing ~ '\n' ~ tool.get('function', tool) | tojson -%}
  {%- endfor -%}
  {%- if messages[0].role != 'system' and 'ROLE' == 'system' -%}
    {%- set as_text.turns = [{'role': 'system', 'content': as_text.listing}] -%}
    {%- set as_text.listing = '' -%}
  {%- endif -%}
{%- endif -%}
{%- for turn in messages -%}
  {%- set as_text.text = turn.content or '' -%}
  {%- if as_text.text is not string -%}
    {%- set as_text.text = as_text.text | map(attribute='text', default='') | join -%}
  {%- endif -%}
  {%- if as_text.listing -%}
    {%- set as_text.text = as_text.text ~ '\n\n' ~ as_text.listing if turn.role == 'system'
        else as_text.listing ~ '\n\n' ~ as_text.text -%}
    {%- set as_text.listing = '' -%}
  {%- endif -%}
  {%- for entry in turn.tool_calls or [] -%}
    {%- set called = entry.get('function', entry) -%}
    {%- set as_text.text = as_text.text ~ ('\n' if as_text.text else '')
        ~ '<tool_call>{"name": ' ~ called.name | tojson ~ ', "arguments": '
        ~ (called.arguments if called.arguments is string else called.arguments | tojson)
        ~ '}</tool_call>' -%}
  {%- endfor -%}
  {%- if turn.role == 'tool' -%}
    {%- set as_text.text = '<tool_response>' ~ as_text.text ~ '</tool_response>' -%}
  {%- endif -%}
  {%- if as_text.after_result and turn.role in ('tool', 'user') -%}
    {%- set as_text.text = as_text.turns[-1].content ~ '\n' ~ as_text.text -%}
    {%- set as_text.turns = as_text.turns[:-1] -%}
  {%- endif -%}
  {%- set as_text.after_result = turn.role == 'tool' -%}
  {%- set as_text.turns = as_text.turns + [dict(
      turn.items() | rejectattr('0', 'eq', 'tool_calls') | list,
      role='user' if turn.role == 'tool' else turn.role, content=as_text.text)] -%}
{%- endfor -%}
{%- set messages = as_text.turns -%}
{%- set tools = none -%}
{{- '' }}"""

# Some templates of vision models show text only if it comes as a list of parts.
CONTENT_AS_PARTS = r"""
{%- set as_parts = namespace(turns=[]) -%}
{%- for turn in messages -%}
  {%- set as_parts.turns = as_parts.turns + [
      dict(turn, content=[{'type': 'text', 'text': turn.content}])
      if turn.content is string else turn] -%}
{%- endfor -%}
{%- set messages = as_parts.turns -%}
{{- '' }}"""


def tools_as_text(role: str) -> str:
    """Lists the tools in the first turn of this role, and writes calls and results as text."""
    return TOOLS_AS_TEXT_NOTE + _TOOLS_AS_TEXT.replace("ROLE", role)
