-- Fills a table, indexes it and groups it.
CREATE TABLE items(id, name, kind);
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 1500000)
INSERT INTO items SELECT n, printf('%x', n * 2654435761 % 4294967291), n * 7 % 1000 FROM numbers;
CREATE INDEX by_name ON items(name);
SELECT kind, count(*), max(name) FROM items GROUP BY kind ORDER BY 2 DESC LIMIT 1;
