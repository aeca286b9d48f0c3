-- Returns a function whose last argument is a call context. The context's first line says whether the other arguments
-- are those of a wrapper function.
local function with_context(callback)
  local given
  local function run(keys, arguments)
    context = given
    return callback(keys, arguments)
  end
  local direct, mapped = plain(run), twin(run)
  return function(keys, arguments)
    given = table.remove(arguments)
    return (string.find(given, '^mapped') and mapped or direct)(keys, arguments)
  end
end
