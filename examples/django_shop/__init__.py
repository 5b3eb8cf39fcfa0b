"""A Django site that takes orders while the daemon is down, and a worker that sends their receipts.

    pip install django
    export PYTHONPATH=/path/to/examples DJANGO_SETTINGS_MODULE=django_shop.settings
    python -m django migrate --run-syncdb
    python -m django runserver &          # or any number of WSGI processes
    ppmq serve &
    ppmq worker django_shop.tasks:send_receipt &
    curl -d item=kettle -d email=a@example.com http://127.0.0.1:8000/orders

The database and the outbox go into the current folder.
"""
