"""The model-written prompts of draft_gain.py, by kind of text."""

from typing import Any

PROSE = (
    "Write the opening of a story about a ferry pilot who finds a letter frozen into the river ice.",
    "Describe a street market in a mountain town at dawn, in three paragraphs.",
    "Write a short essay on why people keep objects that no longer work.",
    "Explain to a curious teenager how tides work, and why there are two a day.",
    "Write a letter from a beekeeper to her brother about a difficult spring.",
    "Write a review of a small restaurant that serves only soup.",
)

# Each is a question, an answer and the next question.
CHATS = (
    (
        "My sourdough comes out flat. What could be wrong?",
        "Most often the starter is weak, or the dough has risen for too long.",
        "The starter doubles in five hours. How do I tell when the dough has risen enough?",
    ),
    (
        "I have two days in Lisbon. Where should I stay?",
        "Baixa is central and level, while Alfama is older, steeper and quieter at night.",
        "My mother cannot climb much. Could you plan the first day for us?",
    ),
    (
        "I want to start running, but I get bored.",
        "Short runs on changing routes help, and so does company.",
        "I have twenty minutes on three mornings a week. What would you do with them?",
    ),
    (
        "My neighbour practises the drums late at night.",
        "That sounds tiring. Have you spoken to them about it?",
        "Not yet, and I do not want a quarrel. How should I bring it up?",
    ),
    (
        "Is a cat or a dog better for a small flat?",
        "A cat usually is, though some calm dogs do well with long walks.",
        "I am away nine hours a day. What should I think about before I adopt one?",
    ),
    (
        "What is the difference between a virus and a bacterium?",
        "A bacterium is a living cell, while a virus needs another cell to copy it.",
        "Then why do antibiotics work against only one of them?",
    ),
)

PYTHON = """class Shelf:
    def __init__(self, capacity):
        self.capacity = capacity
        self.items = {}

    def add(self, name, count):
        if sum(self.items.values()) + count > self.capacity:
            raise ValueError("the shelf is full")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise ValueError("too few are left")
        self.items[name] -= count
"""
JAVASCRIPT = """function summarize(orders) {
  var totals = {};
  for (var i = 0; i < orders.length; i++) {
    var order = orders[i];
    if (order.status === "cancelled") continue;
    totals[order.customer] = (totals[order.customer] || 0) + order.price * order.quantity;
  }
  return Object.keys(totals).map(function (name) {
    return { customer: name, total: totals[name] };
  });
}
"""
SQL = """SELECT members.name, COUNT(loans.id) AS overdue
FROM members
JOIN loans ON loans.member_id = members.id
JOIN books ON books.id = loans.book_id
WHERE loans.returned_at IS NULL AND loans.due_at < CURRENT_DATE
GROUP BY members.name
ORDER BY overdue DESC;
"""
EDITS = (
    ("Rename `items` to `stock`", PYTHON),
    ("Add type annotations and docstrings", PYTHON),
    ("Replace `var` with `const` or `let`", JAVASCRIPT),
    ("Also skip orders that were refunded", JAVASCRIPT),
    ("Keep only members with more than two overdue loans", SQL),
    ("Add each member's email address to the result", SQL),
)


def _tool(name: str, description: str, **parameters: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    _tool("find_trains", "List trains.", origin="A station", destination="A station", date="As YYYY-MM-DD"),
    _tool("send_message", "Send a message.", recipient="A person's name", text="What to say"),
    _tool("search_files", "Search a folder's files.", folder="A path", pattern="The text to find"),
]
REQUESTS = (
    "Find me a train from Utrecht Centraal to Antwerpen-Berchem on 2027-03-14.",
    "Tell Marisol that the plumber comes on Thursday at nine, and that the key is under the blue pot.",
    "Where in src/billing/invoices do we mention LATE_FEE_PERCENT?",
    "Look up trains from Graz to Ljubljana on 2027-05-02, and back on 2027-05-06.",
    "Let Tomasz know, politely, that I cannot come to the rehearsal.",
    "Search both docs/guides and tests/fixtures for the words deprecated option.",
)


def _conversation(*turns: str) -> list[dict[str, str]]:
    return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(turns)]


TOOL_CALLS = "Tool calls"
KINDS = {
    "Prose": list(map(_conversation, PROSE)),
    "Chat": [_conversation(*turns) for turns in CHATS],
    "Code edits": [
        _conversation(f"{edit}, and give the whole code again.\n\n```\n{code}```") for edit, code in EDITS
    ],
    TOOL_CALLS: list(map(_conversation, REQUESTS)),
}
