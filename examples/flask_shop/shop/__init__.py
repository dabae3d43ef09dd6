from flask import Flask

from shop.billing.views import blueprint as billing_pages
from shop.extensions import db, durable
from shop.imports.views import blueprint as import_pages
from shop.views import shop


def create_app(**config):
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 20_000_000
    app.config.from_prefixed_env()
    app.config.update(config)
    db.init_app(app)
    durable.init_app(app)
    for blueprint in (shop, billing_pages, import_pages):
        app.register_blueprint(blueprint)
    with app.app_context():
        durable.migrate()  # A bigger shop would do this in its Alembic history.
        db.create_all()
    return app
