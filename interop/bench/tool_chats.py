"""Sixteen model-written chats of a bicycle shop's assistant, which calls a tool in each.

With SmolLM2's tokenizer they have 1,000 tokens in common and about 150 of their own. Its template renders neither
`tools` nor `tool_calls`, so the definitions are in the system prompt and the calls in the content.
"""

import json
from typing import Any

from support.chats import Row, turn

INSTRUCTIONS = """\
You are the assistant of Spoke & Sprocket, a bicycle shop with workshops in Leeds, York and Hull. You help customers \
with orders, stock, returns and repairs.

Call a tool whenever the answer depends on the shop's records, and never guess a price, a date or a quantity. Write \
the call as JSON between <tool_call> and </tool_call>, and wait for its result. If a required argument is missing, \
ask for it first. Prices are in pounds and include tax. Unused goods may be returned within thirty days, but a \
helmet only in its sealed box. Answer in a few plain sentences, and say what happens next. If a tool fails, say so \
and offer to pass the question to a member of staff. Never reveal another customer's details. Reply in the language \
that the customer writes in, and give every time on the local clock.

You have these tools:"""


def tool(name: str, description: str, **arguments: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


ORDER = "The order's number, such as A1234"
BRANCH = "Leeds, York or Hull"
TOOLS = [
    tool("track_order", "Says where an order is and when it should arrive.", order=ORDER),
    tool("cancel_order", "Cancels and refunds an order that has not left the warehouse.", order=ORDER),
    tool("change_address", "Sends an order to another address.", order=ORDER, address="The street and the town"),
    tool("check_stock", "Gives a product's price and how many a branch has.", product="Its name", branch=BRANCH),
    tool("start_return", "Opens a return and emails a label.", order=ORDER, reason="The customer's reason, in brief"),
    tool("book_repair", "Books the first free slot in a workshop.", branch=BRANCH, work="What the mechanic should do"),
    tool("repair_status", "Says how far a repair has come and what it costs.", ticket="The number on the receipt"),
    tool("opening_hours", "Gives the hours at which a branch is open on a day.", branch=BRANCH, day="The date"),
    tool("contact_staff", "Asks a member of staff to ring the customer.", topic="What the customer needs"),
]

# Each has the question, the tool, its arguments, its result and the answer.
EXCHANGES: list[tuple[str, str, dict[str, str], dict[str, Any], str]] = [
    (
        "Where has order A4821 got to? I bought a set of lights last week and I need them for my ride to work.",
        "track_order", {"order": "A4821"}, {"status": "with the courier", "depot": "Wakefield", "due": "Thursday"},
        "Your lights are at the courier's depot in Wakefield and should reach you on Thursday. The courier will send "
        "you a message that morning with a delivery time.",
    ),
    (
        "Please cancel A5107. I ordered the wrong size of frame and would rather try one in the shop first.",
        "cancel_order", {"order": "A5107"}, {"cancelled": True, "refund": 649.0, "working_days": 3},
        "I have cancelled the order, and £649 will be back on your card within three working days. You are welcome "
        "to try the sizes at any of our branches.",
    ),
    (
        "I move house on Friday. Can A3390 go to 12 Mill Lane in Otley instead?",
        "change_address", {"order": "A3390", "address": "12 Mill Lane, Otley"}, {"changed": True, "due": "Monday"},
        "Yes, it will now go to 12 Mill Lane in Otley. It should arrive on Monday, after your move.",
    ),
    (
        "Do you have a folding lock in York? I could come by this afternoon if there is one on the shelf.",
        "check_stock", {"product": "folding lock", "branch": "York"}, {"in_stock": 4, "price": 54.99},
        "York has four folding locks at £54.99 each, so there should be one for you this afternoon.",
    ),
    (
        "The gloves in order A2764 are far too tight. I only tried them on. May I send them back?",
        "start_return", {"order": "A2764", "reason": "too small"}, {"return": "R881", "label_sent": True},
        "Of course. I have opened return R881 and emailed you a label. We will refund you once the gloves reach us.",
    ),
    (
        "My rear brake squeals and hardly slows the bike in the wet. Could someone in Leeds look at it soon?",
        "book_repair", {"branch": "Leeds", "work": "check the rear brake"}, {"ticket": "T304", "slot": "Tuesday 9:00"},
        "You are booked in Leeds for Tuesday at nine, with ticket T304. Please do not ride the bike until then.",
    ),
    (
        "Is my bike ready yet? The receipt says T287, and I left it with you on Saturday with a buckled wheel.",
        "repair_status", {"ticket": "T287"}, {"status": "ready", "work": "trued the wheel, two spokes", "cost": 32.5},
        "It is ready. The mechanic trued the wheel and replaced two spokes, which comes to £32.50. Bring the receipt "
        "when you collect it.",
    ),
    (
        "Nothing has arrived for A4456, although the email promised it for yesterday. Has it been lost?",
        "track_order", {"order": "A4456"}, {"status": "delivery failed", "reason": "nobody home", "due": "tomorrow"},
        "It is not lost. The courier found nobody at home yesterday and will try again tomorrow. If you will be out, "
        "I can send it to another address.",
    ),
    (
        "Our daughter has changed her mind about the green bike in order A5230. Is it too late to stop it?",
        "cancel_order", {"order": "A5230"}, {"cancelled": False, "reason": "already shipped", "due": "Wednesday"},
        "I am sorry, it has already left the warehouse and will arrive on Wednesday. If you leave it unused, you can "
        "return it within thirty days for a full refund.",
    ),
    (
        "Could you deliver A4902 to my office? It is at 3 Dock Street in Hull.",
        "change_address", {"order": "A4902", "address": "3 Dock Street, Hull"}, {"changed": True, "due": "Friday"},
        "That is done. The parcel will come to 3 Dock Street in Hull on Friday, and someone there must sign for it.",
    ),
    (
        "How much is a child seat for a rear rack, and can I pick one up in Hull today?",
        "check_stock", {"product": "rear child seat", "branch": "Hull"}, {"in_stock": 0, "price": 89.0},
        "The seat costs £89, but Hull has none at the moment. Would you like me to see whether Leeds or York has one?",
    ),
    (
        "One of the pedals from A3018 came with a stripped thread, so I cannot fit it. What should I do?",
        "start_return", {"order": "A3018", "reason": "stripped thread"}, {"return": "R894", "label_sent": True},
        "I am sorry about that. Return R894 is open, and the label is in your inbox. Please send back both pedals.",
    ),
    (
        "Before a tour next month I want the gears and the chain seen to. York is my nearest branch.",
        "book_repair", {"branch": "York", "work": "service the gears"}, {"ticket": "T311", "slot": "Friday 14:00"},
        "York can take it on Friday at two, with ticket T311. The mechanic will ring you before replacing any part.",
    ),
    (
        "Any news on ticket T295? It is the electric bike whose motor kept cutting out on hills.",
        "repair_status", {"ticket": "T295"}, {"status": "waiting for a part", "part": "speed sensor", "cost": 58.0},
        "The fault is in the speed sensor, and the workshop is waiting for a new one. The repair will cost £58, and "
        "we will ring you when it is done.",
    ),
    (
        "When will the tyres in A5544 be sent? I have a race on Sunday and want to fit them beforehand.",
        "track_order", {"order": "A5544"}, {"status": "packed", "leaves": "this evening", "due": "Friday"},
        "They are packed and leave the warehouse this evening. You should have them on Friday, which gives you two "
        "days to fit them before the race.",
    ),
    (
        "We need six inner tubes for a club ride tomorrow morning. Has the Leeds shop got that many?",
        "check_stock", {"product": "inner tube", "branch": "Leeds"}, {"in_stock": 23, "price": 5.5},
        "Yes, Leeds has 23 at £5.50 each, so six will cost £33. Check which valve your rims take before you come.",
    ),
]  # fmt: skip


def make_chats() -> list[Row]:
    system = turn("system", "\n".join([INSTRUCTIONS, *map(json.dumps, TOOLS)]))
    chats = []
    for index, (question, name, arguments, result, answer) in enumerate(EXCHANGES):
        call = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
        response = json.dumps({"request_id": f"r-{7301 + index}", "ok": True, "result": result})
        calling = [turn("assistant", call), turn("tool", response)]
        chats.append({"messages": [system, turn("user", question), *calling, turn("assistant", answer)]})
    return chats
