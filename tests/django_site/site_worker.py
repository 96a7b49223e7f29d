from andon.integrations.django import get_app

app = get_app()
