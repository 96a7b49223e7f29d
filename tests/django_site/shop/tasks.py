import django

import andon
from shop.models import Order

if django.VERSION >= (6,):
    from django.tasks import task
else:
    from django_tasks import task


@task
def read(order, *suffixes, upper=False):
    note = Order.objects.get(id=order).note + "".join(suffixes)
    return note.upper() if upper else note


@task
async def count():
    return await andon.current_job().astep("count", Order.objects.acount)


@task(takes_context=True)
def flaky(context):
    if context.attempt < 3:
        raise andon.TimedOut("not yet")
    return [context.attempt, context.task_result.id]


@task
def broken():
    raise KeyError("oops")
