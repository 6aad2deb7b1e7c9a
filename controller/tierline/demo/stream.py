"""Made-up tickets for the last act, composed from parts, each with a made-up true topic."""

import random

_OPENINGS = ("", "", "", "Hello. ", "Hi there. ", "Good morning. ", "Quick one. ", "Me again. ")
_CLOSINGS = ("", "", "", " Thanks.", " Please help.", " It's urgent.", " Regards, Sam", " Cheers!")
_ITEMS = ("lamp", "kettle", "rug", "desk", "teapot", "duvet", "mirror", "blender", "bookcase")
_REQUESTS = {
    "delivery": (
        "The {item} was due on Monday and still isn't here.",
        "Has my {item} left your warehouse yet?",
        "Tracking for order {order} hasn't moved in six days.",
        "The driver says he left the {item} on my porch, but there is nothing.",
        "Can the {item} be delivered on a Saturday?",
        "I missed the courier. Will they try again tomorrow?",
        "We have moved, so please send order {order} to our new flat.",
        "any idea when my {item} will turn up?",
        "My parcel went to a neighbour, and I don't know which one.",
        "Is there a faster shipping option for the {item}?",
        "Order {order} seems to be stuck at the depot.",
        "Three weeks of waiting and no sign of the {item}.",
        "Could you give me a tracking number for order {order}?",
        "Only one of my two boxes has arrived.",
        "Do I have to be at home when the {item} is dropped off?",
    ),
    "refund": (
        "The {item} arrived cracked, so please give me my money back.",
        "I sent the {item} back two weeks ago and haven't been repaid.",
        "Please refund order {order} to my card.",
        "The {item} is nothing like the photo. Can I return it?",
        "I was charged twice for the {item}, so give one payment back.",
        "You gave me store credit, but I asked for cash.",
        "I cancelled order {order} and the money is still gone.",
        "how do i get reimbursed for a faulty {item}",
        "Only half of what I paid has come back to my bank.",
        "The {item} fell apart after a day. I expect a full refund.",
        "I changed my mind about the {item} and would like to return it.",
        "You accepted my return of order {order}. When do I get paid?",
        "The {item} is the wrong size. Take it back and repay me.",
        "The price dropped the day after I paid. Will you refund the difference?",
        "I don't want a replacement {item}, just my money.",
    ),
    "invoice": (
        "Could you send a VAT invoice for order {order}?",
        "Our accountant needs a receipt for the {item}.",
        "The invoice shows our old company name.",
        "There was no receipt in the box with the {item}.",
        "Please add our purchase order number to the bill.",
        "Where can I download last year's invoices?",
        "I need a document for the {item} to claim it on expenses.",
        "can u resend the pdf invoice for {order}",
        "The tax rate on the bill for the {item} looks wrong.",
        "Can you put both of this month's orders on one invoice?",
        "My insurer asks for proof that I bought the {item}.",
        "Please make out the receipt for order {order} to my employer.",
        "Our finance team wants an itemised statement for order {order}.",
        "The billing address on my receipt has a typo.",
        "I need the paperwork for the {item} for my tax return.",
    ),
    "login": (
        "The site keeps saying that my password is wrong.",
        "I am locked out after three tries.",
        "The reset link you emailed has expired.",
        "I want to order a {item}, but I can't get into my account.",
        "I have a new phone and no longer get the verification codes.",
        "cant remember which email i signed up with",
        "The app logs me out every few minutes.",
        "Somebody else seems to have changed my password.",
        "Signing in just takes me back to the same page.",
        "How do I turn off two-step verification?",
        "It says that no user has my name, but I registered last year.",
        "I can't log on to review my {item}.",
        "The activation email for my profile never came.",
        "My username works on the laptop but not on the tablet.",
        "Why has my access been suspended?",
    ),
}


def made_up_tickets(count: int) -> dict[str, str]:
    """Topics by text: random, but the same in each run. A request can recur in other texts."""
    draw = random.Random(0)
    topics: dict[str, str] = {}
    while len(topics) < count:
        topic = draw.choice(list(_REQUESTS))
        request = draw.choice(_REQUESTS[topic])
        filled = request.format(item=draw.choice(_ITEMS), order=draw.randrange(1000, 10_000))
        topics[draw.choice(_OPENINGS) + filled + draw.choice(_CLOSINGS)] = topic
    return topics
