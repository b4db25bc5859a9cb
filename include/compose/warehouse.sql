-- Runs once, on an empty volume. GPU hosts get this role, which cannot open Airflow's database.
\getenv password WAREHOUSE_PASSWORD
CREATE ROLE gpubench LOGIN PASSWORD :'password';
CREATE DATABASE gpubench OWNER gpubench;
REVOKE CONNECT ON DATABASE airflow FROM PUBLIC;
