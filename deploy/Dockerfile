# From the root of the checkout: docker build -f deploy/Dockerfile -t memprof .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p memprof

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/memprof /usr/local/bin/
ENTRYPOINT ["memprof"]
CMD ["agent", "--dir", "/var/lib/memprof"]
