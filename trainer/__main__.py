"""`accelerate launch -m longtail.trainer RECIPE --data SET --out RUN`"""

from longtail.data_prep.terminal import new_app, run_app
from longtail.trainer.commands import train

app = new_app()
app.command()(train)

if __name__ == "__main__":
    run_app(app)
