FROM --platform=$BUILDPLATFORM golang:1.27 AS build
ENV CGO_ENABLED=0
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH VERSION=devel
RUN GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o /slotwise ./cmd/slotwise

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /slotwise /slotwise
# The user is numeric so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["/slotwise"]
CMD ["serve"]
