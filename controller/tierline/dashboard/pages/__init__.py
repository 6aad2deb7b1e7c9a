"""The pages, in the menu's order. A key's home page is the first that is open to it."""

from tierline.dashboard.pages import engineering, finance, planning, product

SECTIONS = {
    "Finance": finance.PAGES,
    "Product": product.PAGES,
    "Engineering": engineering.PAGES,
    "Planning": planning.PAGES,
}
