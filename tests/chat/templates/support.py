"""Pieces of chat templates, each with one habit of a real one."""

EACH = "{% for m in messages %}BODY{% endfor %}>"


SHOW = "[{{ m.role }}:{{ m.content }}]"


REFUSE = "{{ raise_exception('no') }}"


ALTERNATING = "{% if not loop.first and m.role == loop.previtem.role %}" + REFUSE + "{% endif %}"


TEMPLATES = {
    "refuses a late one": "{% if m.role == 'system' and not loop.first %}" + REFUSE + "{% endif %}",
    "refuses any": "{% if m.role == 'system' %}" + REFUSE + "{% endif %}",
    "drops a late one": "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}",
}


MARK = {"cache_control": {"type": "ephemeral"}}
