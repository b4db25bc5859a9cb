#!/bin/sh
# Writes .env, with new secrets, and the folders that docker-compose.yaml mounts. Run it beside that file.
set -eu

if [ ! -f docker-compose.yaml ]; then
    echo "Run this in the folder that holds docker-compose.yaml." >&2
    exit 2
fi
mkdir -p config models
if [ -e .env ]; then
    echo ".env stays as it is: the database knows its passwords."
    exit 0
fi

hex() { od -A n -v -N "$1" -t x1 /dev/urandom | tr -d ' \n'; }

umask 077
{
    echo "ADMIN_PASSWORD=$(hex 16)"
    echo "POSTGRES_PASSWORD=$(hex 24)"
    echo "WAREHOUSE_PASSWORD=$(hex 24)"
    echo "JWT_SECRET=$(hex 64)"
    echo "API_SECRET_KEY=$(hex 32)"
    echo "FERNET_KEY=$(head -c 32 /dev/urandom | base64 | tr '+/' '-_')"
    getent group video | awk -F : '{ print "VIDEO_GID=" $3 }'
    getent group render | awk -F : '{ print "RENDER_GID=" $3 }'
} > .env
echo "Wrote .env. Log in as admin, with its ADMIN_PASSWORD. Put gpubench.yaml in ./config."
